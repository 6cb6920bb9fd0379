"""What happens in a worker before the first step."""
