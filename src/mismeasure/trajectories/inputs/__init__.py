"""From a laboratory's table of tests to padded cohorts and their priors."""
