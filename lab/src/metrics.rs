//! What the daemon serves at `/metrics`.

use std::{
    io::{Read, Write},
    net::{SocketAddr, TcpStream},
};

use anyhow::{Context, Result, ensure};

use crate::wait::HANG;

#[derive(Debug)]
pub struct Metrics(String);

impl Metrics {
    pub(crate) fn scrape(address: SocketAddr) -> Result<Self> {
        let mut stream = TcpStream::connect(address)?;
        stream.set_read_timeout(Some(HANG))?;
        stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n")?;
        let mut response = String::new();
        stream.read_to_string(&mut response)?;
        let (head, body) = response.split_once("\r\n\r\n").context("the response has no body")?;
        ensure!(head.split(' ').nth(1) == Some("200"), "/metrics answered {head}");
        Ok(Self(body.into()))
    }

    /// The labels and the value of each series called `name`.
    pub fn series<'a>(&'a self, name: &'a str) -> impl Iterator<Item = (&'a str, f64)> {
        self.0.lines().filter_map(move |line| {
            let (labels, value) = line.strip_prefix(name)?.strip_prefix('{')?.rsplit_once("} ")?;
            Some((labels, value.parse().ok()?))
        })
    }

    /// The sum over all labels. A metric that is not served is an error, not a zero.
    pub fn sum(&self, name: &str) -> Result<f64> {
        let values = self.series(name).map(|(_, value)| value);
        values
            .reduce(|sum, value| sum + value)
            .with_context(|| format!("no {name} in:\n{}", self.0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sums_one_name_over_its_labels() {
        let metrics =
            Metrics("# HELP up Up.\nup{a=\"x\"} 2\nup{a=\"y z\"} 1.5\nup_max{a=\"x\"} 9\n".into());
        assert_eq!(metrics.sum("up").unwrap(), 3.5);
        assert!(metrics.sum("down").is_err());
    }
}
