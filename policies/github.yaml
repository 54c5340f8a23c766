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

tests:
  - allow: POST https://github.com/acme/app.git/git-receive-pack
  - allow: POST https://api.github.com/repos/acme/app/pulls
  - allow: tcp://github.com:22
  - allow: https://raw.githubusercontent.com/acme/app/main/README.md
  - deny: https://acme.github.io/
  - deny: https://example.com/
