"""What differs between classic Spark and Spark Connect. PySpark is imported only inside functions."""
