"""What the user docs of release 0.1.0 show, and the data that it stored. All of it must keep working."""
