# yaml-language-server: $schema=../policy.schema.json
# A job that reads a database inside the company and talks to partners outside it.
default: deny
include: [huggingface, ./team.yaml] # a preset, and a file next to this one

allow:
  # Private addresses are closed unless a rule says otherwise.
  - host: warehouse.corp.example.com:5432
    internal: true
  - 10.20.30.0/24:9092 # a range inside the private ones opens itself
  - 203.0.113.0/24 # a bare range: every TCP port, but no DNS names
  - "[2001:db8:40::/48]:443"
  - bücher.example:443 # the same as xn--bcher-kva.example
  - name: migration from the old vendor
    host: sftp.vendor.example:22
    until: 2099-01-31T00:00:00Z # open connections are closed then

deny:
  - 203.0.113.128/25

tests:
  # tcp:// is a client that speaks neither TLS nor HTTP; address is what the name resolves to.
  - {allow: "tcp://warehouse.corp.example.com:5432", address: 10.1.2.3}
  - {deny: "tcp://warehouse.corp.example.com:5432", address: 169.254.169.254}
  - {deny: "https://docs.example.com/", address: 10.1.2.3}
  - allow: 10.20.30.4:9092
  - deny: 10.20.30.4:22
  - allow: 203.0.113.7:8443
  - deny: 203.0.113.200:8443
  - allow: "[2001:db8:40::1]:443"
  - allow: https://xn--bcher-kva.example/
  - allow: https://huggingface.co/
