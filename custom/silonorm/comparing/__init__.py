"""Many runs, planned and carried out as one comparison."""
