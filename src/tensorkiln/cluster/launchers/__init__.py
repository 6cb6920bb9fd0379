"""The ways to start agents: on this machine, on Spark, or in a cluster that a platform started."""
