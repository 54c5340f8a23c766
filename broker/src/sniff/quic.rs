//! Recognises the start of a QUIC connection, whose server name the relay does not read.

/// Servers must ignore an opening datagram that is shorter.
const MIN_OPENING: usize = 1200;
/// Of the form that is reserved for versions that nobody speaks.
const UNSPOKEN_VERSION: [u8; 4] = [0x1a, 0x2a, 0x3a, 0x4a];

/// If `datagram` opens a QUIC connection, the reply that makes its sender give up at once and
/// fall back to TCP: a version negotiation with no usable version.
pub(crate) fn refusal(datagram: &[u8]) -> Option<Vec<u8>> {
    let (&[flags, version @ ..], rest) = datagram.split_first_chunk::<5>()?;
    let is_quic = matches!(
        version,
        [0, 0, 0, 1]
            | [0x6b, 0x33, 0x43, 0xcf]
            | [0x70, 0x9a, 0x50, 0xc4]
            | [0xff, 0, 0, _]
            | [0xfa, 0xce, 0xb0, _]
            | [b'Q' | b'T', b'0', _, _]
    );
    if flags & 0x80 == 0 || !is_quic || datagram.len() < MIN_OPENING {
        return None;
    }
    let (destination_id, rest) = connection_id(rest)?;
    let (source_id, _) = connection_id(rest)?;
    let header = [0xc0, 0, 0, 0, 0];
    Some([&header[..], source_id, destination_id, &UNSPOKEN_VERSION].concat())
}

/// Splits off an id together with its length byte.
fn connection_id(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    bytes.split_at_checked(1 + usize::from(*bytes.first()?))
}
