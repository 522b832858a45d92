//! What a client is told when the server's last connections are kept from it. The codes are those
//! of any other refusal.

use std::sync::LazyLock;

const WHY: &str = "dbweir: the server's last connections are kept for other clients";

/// An ErrorResponse for a primary, and one for a standby.
pub static POSTGRES: LazyLock<[Vec<u8>; 2]> = LazyLock::new(|| {
    ["53300", "57P03"].map(|code| {
        let fields = format!("SFATAL\0VFATAL\0C{code}\0M{WHY}\0\0");
        [b"E", &(4 + fields.len() as u32).to_be_bytes()[..], fields.as_bytes()].concat()
    })
});

/// Error 1040, in place of the greeting.
pub static MYSQL: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let body = [b"\xff\x10\x04", format!("Too many connections ({WHY})").as_bytes()].concat();
    [&(body.len() as u32).to_le_bytes(), &body[..]].concat()
});
