"""Records a call again under other conditions, for `vary=`."""
