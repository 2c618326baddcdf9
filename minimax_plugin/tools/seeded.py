"""The mark that `tiny` leaves in a checkpoint, so that `smoke` can tell that it is untrained."""

MARK = "seeded.json"
