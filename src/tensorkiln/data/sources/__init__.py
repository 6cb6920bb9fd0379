"""Takes in what users pass as data: tables, DataFrames, RDDs and files."""
