"""The Keras training loop, as it runs in each worker."""
