"""What `silonorm check` and every site do before training."""
