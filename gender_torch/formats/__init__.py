"""Writers of predictions and turns, in the formats of other tools."""
