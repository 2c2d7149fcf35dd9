"""What `quantd.torch` is made of."""
