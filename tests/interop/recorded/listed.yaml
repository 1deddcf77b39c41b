name: talk/
replication: 1
labels:
- name: content-type
  value: text/csv
- name: uuid-field
  value: _uuid
fragment:
  length: 1024
  compression_codec: GZIP
  stores:
  - file:///bucket/
  refresh_interval: 1s
  path_postfix_template: date={{ .Spool.FirstAppendTime.Format "2006-01-02" }}
children:
- name: talk/a
  revision: 3
- name: talk/b
  revision: 3
