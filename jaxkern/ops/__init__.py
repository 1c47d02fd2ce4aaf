"""The ops. Each module has the public function, which checks arguments, and its `Op`."""
