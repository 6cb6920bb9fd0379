"""`tensorkiln doctor`: tries what a job would need."""
