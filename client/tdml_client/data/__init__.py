"""From a user's rows and loaders to a job's shards and folds."""
