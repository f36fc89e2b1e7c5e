"""What the probe and the sources share inside an observed process. Importing it imports no third-party package."""
