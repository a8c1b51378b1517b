"""What is predicted: the loss, the counts that add up across sites, and the metrics."""
