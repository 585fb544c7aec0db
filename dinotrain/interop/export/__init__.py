"""`dinotrain export`: writes a backbone, alone or with a head, for another library, checks it and describes it."""
