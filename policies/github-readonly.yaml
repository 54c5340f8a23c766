# yaml-language-server: $schema=policy.schema.json
# Clone, fetch and download from GitHub over HTTPS, and read its REST and GraphQL APIs.
# No push, no SSH and no mutation.
default: deny

allow:
  - {name: github pages and refs, host: "github.com:443", methods: [GET, HEAD]}
  - name: github fetch
    host: github.com:443
    methods: [POST]
    paths: ["/*/*/git-upload-pack"]
  # This call only hands out URLs. Those for uploads are of no use, since no rule admits a PUT.
  - name: github lfs batch
    host: github.com:443
    methods: [POST]
    paths: ["/*/*/info/lfs/objects/batch"]
  - {name: github api reads, host: "api.github.com:443", methods: [GET, HEAD]}
  - {name: github graphql reads, host: "api.github.com:443", paths: [/graphql], graphql: {query: ["*"]}}
  - {host: "codeload.github.com:443", methods: [GET, HEAD]}
  - {host: "raw.githubusercontent.com:443", methods: [GET, HEAD]}
  - {host: "gist.githubusercontent.com:443", methods: [GET, HEAD]}
  - {host: "media.githubusercontent.com:443", methods: [GET, HEAD]}
  - {host: "objects.githubusercontent.com:443", methods: [GET, HEAD]}
  - {host: "release-assets.githubusercontent.com:443", methods: [GET, HEAD]}
  - {host: "github-cloud.githubusercontent.com:443", methods: [GET, HEAD]}
  - {host: "github-cloud.s3.amazonaws.com:443", methods: [GET, HEAD]}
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
  - allow: GET https://github.com/acme/app.git/info/refs
  - allow: POST https://github.com/acme/app.git/git-upload-pack
  - allow: GET https://api.github.com/repos/acme/app/issues
  - allow: GRAPHQL https://api.github.com/graphql query repository
  - allow: GET https://api.github.com/repositories/1234/issues # as `Link` headers spell it
  - allow: POST https://github.com/acme/app.git/info/lfs/objects/batch
  - allow: GET https://github-cloud.githubusercontent.com/alambic/media/1/ab/cd/abcd
  - allow: GET https://results-receiver.actions.githubusercontent.com/rest/runs/1/logs
  - allow: GET https://productionresultssa7.blob.core.windows.net/actions-results/1/job-logs.txt
  - deny: https://productionresultssa7x.blob.core.windows.net/
  - deny: PUT https://github-cloud.s3.amazonaws.com/alambic/media/1/ab/cd/abcd
  - deny: POST https://lfs.github.com/acme/app/objects/abcd/verify
  - deny: POST https://github.com/acme/app.git/info/lfs/locks
  - deny: POST https://github.com/acme/app.git/git-receive-pack
  - deny: GRAPHQL https://api.github.com/graphql mutation addComment
  - deny: DELETE https://api.github.com/repos/acme/app
  - deny: tcp://github.com:22
  - deny: https://uploads.github.com/
