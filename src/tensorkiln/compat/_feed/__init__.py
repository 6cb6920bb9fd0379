"""The live feed of `TFCluster`: Spark jobs that send rows to nodes which are already running."""
