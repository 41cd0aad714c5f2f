"""What the cluster does to a job: nodes, signals, disks, limits, and time that stands still."""
