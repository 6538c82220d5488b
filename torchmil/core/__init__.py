"""What everything else builds on: bags, errors, devices and memory."""
