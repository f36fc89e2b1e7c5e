"""Starting the target with the probe inside it, feeding it, and stopping all its processes."""
