"""What every other package uses: errors, seeds, files, settings and arithmetic on named tensors."""
