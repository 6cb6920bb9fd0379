"""Property tests on generated models. CONTRIBUTING.md says how to run other seeds."""
