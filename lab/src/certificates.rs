//! A certificate authority of the lab's own, and what it has signed for the server.

use std::{
    net::IpAddr,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::Result;

use crate::process::Run;

/// PEM files.
#[derive(Clone)]
pub struct Certificates {
    pub authority: PathBuf,
    pub authority_key: PathBuf,
    pub server: PathBuf,
    /// RSA-2048, like the one that Debian makes.
    pub server_key: PathBuf,
}

impl Certificates {
    pub(crate) fn issue(dir: &Path, addresses: [IpAddr; 2]) -> Result<Self> {
        let issue = |name: &str, details: &str| {
            Command::new("openssl")
                .current_dir(dir)
                .args(["req", "-x509", "-nodes", "-days", "2", "-subj", &format!("/CN={name}")])
                .args(["-keyout", &format!("{name}.key"), "-out", &format!("{name}.crt")])
                .args(details.split_whitespace())
                .run()
                .map(|_| (dir.join(format!("{name}.crt")), dir.join(format!("{name}.key"))))
        };
        let (authority, authority_key) =
            issue("authority", "-newkey ec -pkeyopt ec_paramgen_curve:P-256")?;
        let names = addresses.map(|address| format!("IP:{address}")).join(",");
        let (server, server_key) = issue(
            "server",
            &format!(
                "-newkey rsa:2048 -CA authority.crt -CAkey authority.key
                 -addext basicConstraints=CA:FALSE -addext subjectAltName={names}"
            ),
        )?;
        Ok(Self { authority, authority_key, server, server_key })
    }
}
