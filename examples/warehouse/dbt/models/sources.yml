version: 2
sources:
  - name: barca
    meta:
      external_location: "{{ env_var('SCRATCH') }}/{name}.parquet"
    tables:
      - name: by_day
        columns:
          - name: day
            data_tests: [unique, not_null]
