"""`dinotrain export`: writes a backbone for another library, checks it and describes it."""
