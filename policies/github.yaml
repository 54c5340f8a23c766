# yaml-language-server: $schema=policy.schema.json
# GitHub over HTTPS and SSH, for reading and writing. Anyone can own a repository,
# so this is also a way to send data out: prefer github-readonly where it suffices.
default: deny

allow:
  - github.com:22,443
  - ssh.github.com:443
  - api.github.com:443
  - uploads.github.com:443
  - codeload.github.com:443
  - lfs.github.com:443
  - raw.githubusercontent.com:443
  - gist.githubusercontent.com:443
  - media.githubusercontent.com:443
  - objects.githubusercontent.com:443
  - release-assets.githubusercontent.com:443
  - github-cloud.githubusercontent.com:443
  # LFS objects. With `methods` the gateway reads `Host`, which could name another bucket.
  - {host: "github-cloud.s3.amazonaws.com:443", methods: [GET, HEAD, PUT]}
  # Logs and artifacts of Actions. No wildcard for Azure: anyone could register a name under it.
  - {host: "*.actions.githubusercontent.com:443", methods: [GET, HEAD]}
  - {host: "productionresultssa0.blob.core.windows.net:443", methods: [GET, HEAD]}
  - {host: "productionresultssa1.blob.core.windows.net:443", methods: [GET, HEAD]}
  - {host: "productionresultssa2.blob.core.windows.net:443", methods: [GET, HEAD]}
  - {host: "productionresultssa3.blob.core.windows.net:443", methods: [GET, HEAD]}
  - {host: "productionresultssa4.blob.core.windows.net:443", methods: [GET, HEAD]}
  - {host: "productionresultssa5.blob.core.windows.net:443", methods: [GET, HEAD]}
  - {host: "productionresultssa6.blob.core.windows.net:443", methods: [GET, HEAD]}
  - {host: "productionresultssa7.blob.core.windows.net:443", methods: [GET, HEAD]}
  - {host: "productionresultssa8.blob.core.windows.net:443", methods: [GET, HEAD]}
  - {host: "productionresultssa9.blob.core.windows.net:443", methods: [GET, HEAD]}
  - {host: "productionresultssa10.blob.core.windows.net:443", methods: [GET, HEAD]}
  - {host: "productionresultssa11.blob.core.windows.net:443", methods: [GET, HEAD]}
  - {host: "productionresultssa12.blob.core.windows.net:443", methods: [GET, HEAD]}
  - {host: "productionresultssa13.blob.core.windows.net:443", methods: [GET, HEAD]}
  - {host: "productionresultssa14.blob.core.windows.net:443", methods: [GET, HEAD]}
  - {host: "productionresultssa15.blob.core.windows.net:443", methods: [GET, HEAD]}
  - {host: "productionresultssa16.blob.core.windows.net:443", methods: [GET, HEAD]}
  - {host: "productionresultssa17.blob.core.windows.net:443", methods: [GET, HEAD]}
  - {host: "productionresultssa18.blob.core.windows.net:443", methods: [GET, HEAD]}
  - {host: "productionresultssa19.blob.core.windows.net:443", methods: [GET, HEAD]}

tests:
  - allow: POST https://github.com/acme/app.git/git-receive-pack
  - allow: POST https://api.github.com/repos/acme/app/pulls
  - allow: tcp://github.com:22
  - allow: https://raw.githubusercontent.com/acme/app/main/README.md
  - allow: GET https://api.github.com/repositories/1234/issues # as `Link` headers spell it
  - allow: POST https://github.com/acme/app.git/info/lfs/objects/batch
  - allow: GET https://github-cloud.githubusercontent.com/alambic/media/1/ab/cd/abcd
  - allow: PUT https://github-cloud.s3.amazonaws.com/alambic/media/1/ab/cd/abcd
  - allow: POST https://lfs.github.com/acme/app/objects/abcd/verify
  - allow: GET https://results-receiver.actions.githubusercontent.com/rest/runs/1/logs
  - allow: GET https://productionresultssa7.blob.core.windows.net/actions-results/1/job-logs.txt
  - deny: https://productionresultssa7x.blob.core.windows.net/
  - deny: https://acme.github.io/
  - deny: https://example.com/
