"""The weekly job, in three steps that share one folder: plan, check and publish."""
