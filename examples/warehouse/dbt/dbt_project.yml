name: marts
profile: marts
flags:
  send_anonymous_usage_stats: false
models:
  +materialized: table
