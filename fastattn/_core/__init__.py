"""What every operator stands on. Nothing here imports the rest of the package."""
