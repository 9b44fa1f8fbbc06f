//! Both ends of a new connection prove that they know the replay's secret, without sending it.
//!
//! Until then only a few bytes of fixed length are read, so a stranger learns nothing and can cost nothing.

use std::io::{self, ErrorKind, Read, Write};

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

const GREETING: &[u8; 16] = b"commtrace meet 1";

type Block = [u8; 32];

/// The listener's side. A stranger is `PermissionDenied`.
pub(super) fn admit(mut stream: impl Read + Write, secret: &str) -> io::Result<()> {
    let ours = nonce()?;
    stream.write_all(&[&GREETING[..], &ours].concat())?;
    let (theirs, proof): (Block, Block) = (read(&mut stream)?, read(&mut stream)?);
    verify(mac(secret, "joiner", [ours, theirs]), &proof)?;
    stream.write_all(&mac(secret, "listener", [ours, theirs]).finalize().into_bytes())
}

/// The joiner's side. Something other than a replay is `InvalidData`, and another replay is `PermissionDenied`.
pub(super) fn enter(mut stream: impl Read + Write, secret: &str) -> io::Result<()> {
    if read(&mut stream)? != *GREETING {
        return Err(io::Error::new(ErrorKind::InvalidData, "what listens there is no replay"));
    }
    let (theirs, ours) = (read(&mut stream)?, nonce()?);
    stream.write_all(&[&ours[..], &mac(secret, "joiner", [theirs, ours]).finalize().into_bytes()].concat())?;
    let proof = read(&mut stream).map_err(|error| match error.kind() {
        ErrorKind::UnexpectedEof => ErrorKind::PermissionDenied.into(),
        _ => error,
    })?;
    verify(mac(secret, "listener", [theirs, ours]), &proof)
}

fn mac(secret: &str, role: &str, nonces: [Block; 2]) -> Hmac<Sha256> {
    let mac = Hmac::new_from_slice(secret.as_bytes()).expect("HMAC takes a key of any length");
    mac.chain_update(role).chain_update(nonces.as_flattened())
}

fn verify(mac: Hmac<Sha256>, proof: &Block) -> io::Result<()> {
    mac.verify_slice(proof).map_err(|_| ErrorKind::PermissionDenied.into())
}

fn nonce() -> io::Result<Block> {
    let mut bytes = [0; 32];
    getrandom::fill(&mut bytes).map(|()| bytes).map_err(|error| io::Error::other(error.to_string()))
}

fn read<const N: usize>(stream: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    stream.read_exact(&mut bytes).map(|()| bytes)
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;

    use super::*;

    fn meet(listener: impl FnOnce(UnixStream) -> io::Result<()> + Send, secret: &str) -> [Result<(), ErrorKind>; 2] {
        let (ours, theirs) = UnixStream::pair().unwrap();
        std::thread::scope(|scope| {
            let listening = scope.spawn(|| listener(theirs));
            let entered = enter(ours, secret);
            [listening.join().unwrap(), entered].map(|result| result.map_err(|error| error.kind()))
        })
    }

    #[test]
    fn only_the_same_secret_gets_in() {
        assert_eq!(meet(|stream| admit(stream, "a"), "a"), [Ok(()); 2]);
        assert_eq!(meet(|stream| admit(stream, "a"), "b"), [Err(ErrorKind::PermissionDenied); 2]);
    }

    #[test]
    fn a_listener_that_echoes_the_proof_is_not_believed() {
        let echo = |mut stream: UnixStream| {
            stream.write_all(&[&GREETING[..], &[0; 32]].concat())?;
            let said: [u8; 64] = read(&mut stream)?;
            stream.write_all(&said[32..])
        };
        assert_eq!(meet(echo, "a"), [Ok(()), Err(ErrorKind::PermissionDenied)]);
    }
}
