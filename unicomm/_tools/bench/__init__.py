"""`unicomm bench`: verified timings beside other libraries."""
