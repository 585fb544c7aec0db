"""Times each command, public function and data source beside the plainest program that does the same job."""
