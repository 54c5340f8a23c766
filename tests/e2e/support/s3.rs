//! SeaweedFS at `https://s3.example.test`, checking signatures.

use postern_harness::World;
use serde_json::json;

use super::{Run, Started, tool};

pub const S3_KEY_ID: &str = "EXAMPLEID";

pub fn start_s3(world: &World, secret: &str) -> Started {
    world.address_of("s3.example.test").unwrap();
    let leaf = world.ca().leaf(&["s3.example.test"]).unwrap();
    let key = json!({"accessKey": S3_KEY_ID, "secretKey": secret});
    let identities =
        json!({"identities": [{"name": "agent", "credentials": [key], "actions": ["Admin"]}]});
    std::fs::write(world.dir().join("s3.json"), identities.to_string()).unwrap();
    let mut weed = world.internet().command(tool("tools/bin/weed"));
    let flags = "server -dir=. -ip=127.0.0.1 -ip.bind=0.0.0.0 -master.volumeSizeLimitMB=256 -volume.max=20 \
                 -filer.localSocket=filer.sock -s3 -s3.port=443 -s3.config=s3.json -s3.localSocket=s3.sock";
    weed.args(flags.split(' '))
        .current_dir(world.dir())
        .env("TMPDIR", world.dir());
    weed.arg("-s3.cert.file").arg(&leaf.certificate_file);
    weed.arg("-s3.key.file").arg(&leaf.key_file).start()
}
