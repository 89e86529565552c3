"""The size limit of `.barca/`. `eviction` has the policy, and `meter` the check that follows a command."""
