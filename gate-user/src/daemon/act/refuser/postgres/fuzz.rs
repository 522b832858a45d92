//! Whatever a client may open with, arriving in pieces of any size.

use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

use super::*;

const SSL: &[u8] = b"\0\0\0\x08\x04\xd2\x16\x2f";
const GSS: &[u8] = b"\0\0\0\x08\x04\xd2\x16\x30";

/// What the refuser makes of `sent`, and what it has answered by then.
fn heard(sent: &[u8], piece: usize, may_encrypt: bool) -> (io::Result<ClientRequest>, Vec<u8>) {
    let (mut client, server) = tokio::io::duplex(piece);
    let mut stream = tokio::io::join(server, Vec::new());
    let speak = async move {
        _ = client.write_all(sent).await;
        drop(client);
        std::future::pending().await
    };
    let request = tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(async {
        tokio::select! {
            request = read_request(&mut stream, may_encrypt) => request,
            never = speak => never,
        }
    });
    (request, stream.into_inner().1)
}

fn cancel_request() -> impl Strategy<Value = Vec<u8>> {
    vec(any::<u8>(), 8..=260).prop_map(|rest| {
        [&(8 + rest.len() as u32).to_be_bytes()[..], b"\x04\xd2\x16\x2e", &rest].concat()
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn a_cancel_request_is_forwarded_whole_and_alone_or_not_at_all(
        asked in vec(prop::sample::select(&[SSL, GSS][..]), 0..=2),
        cancel in cancel_request(),
        after in vec(any::<u8>(), 0..8),
        lost in 0..16usize,
        piece in 1..40usize,
    ) {
        let sent = [&asked.concat()[..], &cancel, &after].concat();
        let (request, answers) = heard(&sent[..sent.len() - lost], piece, false);
        prop_assert_eq!(answers, b"N".repeat(asked.len()));
        match request {
            Ok(ClientRequest::Cancel(forwarded)) => prop_assert_eq!(forwarded, cancel),
            other => prop_assert!(other.is_err() && lost > after.len()),
        }
    }

    #[test]
    fn no_opening_gets_more_than_it_asked_for(
        parts in vec(prop_oneof![
            prop::sample::select(&[SSL, GSS][..]).prop_map(<[u8]>::to_vec),
            any::<u32>().prop_map(|len| [len, 80_877_102].map(u32::to_be_bytes).concat()),
            cancel_request(),
            vec(any::<u8>(), 0..20),
        ], 0..8),
        piece in 1..40usize,
        may_encrypt: bool,
    ) {
        let sent = parts.concat();
        let (request, answers) = heard(&sent, piece, may_encrypt);
        prop_assert!(b"NNN".starts_with(&answers));
        let rest = &sent[SSL.len() * answers.len()..];
        match request {
            Ok(ClientRequest::Tls) => prop_assert!(may_encrypt && rest.starts_with(SSL)),
            Ok(ClientRequest::Cancel(cancel)) => prop_assert!(cancel.len() <= 268 && rest.starts_with(&cancel)),
            Ok(ClientRequest::Login(_)) => prop_assert!(answers.len() == 3 || !rest.starts_with(SSL)),
            Err(error) => prop_assert_eq!(error.kind(), io::ErrorKind::UnexpectedEof),
        }
    }
}
