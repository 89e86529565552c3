marts:
  target: local
  outputs:
    local:
      type: duckdb
      path: "{{ env_var('SCRATCH') }}/marts.duckdb"
