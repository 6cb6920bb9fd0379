"""Talks to Spark, and hides what differs between classic Spark and Spark Connect."""
