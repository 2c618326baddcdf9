"""The name of the file that `tiny` leaves in a checkpoint, by which `smoke` tells that it is untrained."""

MARK = "seeded.json"
