# yaml-language-server: $schema=policy.schema.json
# Clone, fetch and download from GitHub over HTTPS, and read its REST API.
# No push, no SSH, and no GraphQL, whose reads and writes look alike.
default: deny

allow:
  - {name: github pages and refs, host: "github.com:443", methods: [GET, HEAD]}
  - name: github fetch
    host: github.com:443
    methods: [POST]
    paths: ["/*/*/git-upload-pack"]
  - {name: github api reads, host: "api.github.com:443", methods: [GET, HEAD]}
  - {host: "codeload.github.com:443", methods: [GET, HEAD]}
  - {host: "raw.githubusercontent.com:443", methods: [GET, HEAD]}
  - {host: "gist.githubusercontent.com:443", methods: [GET, HEAD]}
  - {host: "media.githubusercontent.com:443", methods: [GET, HEAD]}
  - {host: "objects.githubusercontent.com:443", methods: [GET, HEAD]}
  - {host: "release-assets.githubusercontent.com:443", methods: [GET, HEAD]}

tests:
  - allow: GET https://github.com/acme/app.git/info/refs
  - allow: POST https://github.com/acme/app.git/git-upload-pack
  - allow: GET https://api.github.com/repos/acme/app/issues
  - deny: POST https://github.com/acme/app.git/git-receive-pack
  - deny: POST https://api.github.com/graphql
  - deny: DELETE https://api.github.com/repos/acme/app
  - deny: tcp://github.com:22
  - deny: https://uploads.github.com/
