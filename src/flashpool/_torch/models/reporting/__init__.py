"""The parts of `report`: finding the poolings, timing, restoring the state, and the record."""
