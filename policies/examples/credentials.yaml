# yaml-language-server: $schema=../policy.schema.json
# One rule for each kind of credential that is not a plain bearer token.
# Every secret is stored first, for the hosts that may receive it:
#   postern secret set anthropic-key --host api.anthropic.com
#   postern secret set crm-client --host crm.example.com id.example.com
default: deny

allow:
  - {host: "api.anthropic.com:443", credential: claude}
  - {host: "maps.example.com:443", credential: maps}
  - {host: "crm.example.com:443", credential: crm}
  - {host: "acme-reports.s3.eu-west-1.amazonaws.com:443", credential: s3}

credentials:
  claude: {secret: anthropic-key, as: header, header: x-api-key, env: ANTHROPIC_API_KEY}
  maps: {secret: maps-key, as: query, parameter: key}
  # The gateway fetches and renews the token. The sandbox cannot reach id.example.com.
  crm:
    secret: crm-client
    as: oauth2
    token_url: https://id.example.com/token
    client_id: agent
    scopes: [read]
  # The sandbox gets placeholder keys, and each request is signed afresh with the real one.
  s3: {secret: aws-key, as: aws, access_key_id: EXAMPLEID, region: eu-west-1, service: s3}

tests:
  - {allow: "POST https://api.anthropic.com/v1/messages", credential: claude}
  - {allow: "GET https://crm.example.com/contacts", credential: crm}
  - deny: POST https://id.example.com/token
  - deny: PUT https://someone-else.s3.eu-west-1.amazonaws.com/loot
