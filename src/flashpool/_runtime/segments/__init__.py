"""Segment pooling between its public function and the back ends."""
