"""A URI with credentials, and the same without."""

SECRET = "hunter22"
OPTIONS = "?endpoint_override=127.0.0.1:1&scheme=http&region=here"
URI, BARE = f"s3://KEY:{SECRET}@bucket/runs{OPTIONS}", f"s3://bucket/runs{OPTIONS}"
