//! Raw TCP and UDP mocks.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use anyhow::Result;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

use crate::World;
use crate::world::Task;

/// A TCP server in the internet.
pub struct TcpMock {
    address: SocketAddr,
    counts: Arc<Counts>,
    received: Arc<Mutex<Vec<u8>>>,
    _task: Task,
}

/// A UDP server in the internet that sends each datagram back.
pub struct UdpMock {
    address: SocketAddr,
    datagrams: Arc<Mutex<Vec<Vec<u8>>>>,
    _task: Task,
}

#[derive(Default)]
struct Counts {
    accepted: AtomicUsize,
    open: AtomicUsize,
}

impl World {
    /// A server that sends back what it reads, and closes after its client does.
    pub fn tcp_echo(&self, address: impl Into<SocketAddr>) -> Result<TcpMock> {
        self.tcp_greeter(address, b"")
    }

    /// A server that speaks first, as SSH and SMTP do, and then echoes.
    pub fn tcp_greeter(&self, address: impl Into<SocketAddr>, greeting: &[u8]) -> Result<TcpMock> {
        let received = Arc::<Mutex<Vec<u8>>>::default();
        let (record, greeting) = (received.clone(), greeting.to_vec());
        let mut mock = self.tcp_server(address, move |stream| {
            greet_and_echo(stream, greeting.clone(), record.clone())
        })?;
        mock.received = received;
        Ok(mock)
    }

    /// A server that hands each connection to `handler`.
    pub fn tcp_server<F>(
        &self,
        address: impl Into<SocketAddr>,
        handler: impl Fn(TcpStream) -> F + Send + 'static,
    ) -> Result<TcpMock>
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        let listener = self.internet.listen(address.into())?;
        let address = listener.local_addr()?;
        let counts = Arc::<Counts>::default();
        let shared = counts.clone();
        let task = self.internet.spawn(accept_each(listener, move |stream| {
            let counts = shared.clone();
            counts.open.fetch_add(1, SeqCst);
            counts.accepted.fetch_add(1, SeqCst);
            let serving = handler(stream);
            async move {
                let outcome = serving.await;
                counts.open.fetch_sub(1, SeqCst);
                outcome
            }
        }));
        Ok(TcpMock {
            address,
            counts,
            received: Arc::default(),
            _task: task,
        })
    }

    pub fn udp_echo(&self, address: impl Into<SocketAddr>) -> Result<UdpMock> {
        let socket = self.internet.bind_udp(address.into())?;
        let address = socket.local_addr()?;
        let datagrams = Arc::<Mutex<Vec<Vec<u8>>>>::default();
        let record = datagrams.clone();
        let task = self.internet.spawn(async move {
            let mut buffer = vec![0; 65_536];
            while let Ok((length, client)) = socket.recv_from(&mut buffer).await {
                record.lock().unwrap().push(buffer[..length].to_vec());
                let _ = socket.send_to(&buffer[..length], client).await;
            }
        });
        Ok(UdpMock {
            address,
            datagrams,
            _task: task,
        })
    }
}

impl TcpMock {
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// How many connections were ever accepted.
    pub fn connections(&self) -> usize {
        self.counts.accepted.load(SeqCst)
    }

    pub fn open_connections(&self) -> usize {
        self.counts.open.load(SeqCst)
    }

    /// What an echoing server has read, over all its connections.
    pub fn received(&self) -> Vec<u8> {
        self.received.lock().unwrap().clone()
    }
}

impl UdpMock {
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub fn datagrams(&self) -> Vec<Vec<u8>> {
        self.datagrams.lock().unwrap().clone()
    }
}

/// Serves connections until dropped, which closes them. Clients may fail; that is no error here.
pub(crate) async fn accept_each<F>(listener: TcpListener, handler: impl Fn(TcpStream) -> F)
where
    F: Future<Output = Result<()>> + Send + 'static,
{
    let mut connections = JoinSet::new();
    loop {
        let (stream, _) = listener.accept().await.expect("a mock can accept");
        while connections.try_join_next().is_some() {}
        connections.spawn(handler(stream));
    }
}

async fn greet_and_echo(
    mut stream: TcpStream,
    greeting: Vec<u8>,
    record: Arc<Mutex<Vec<u8>>>,
) -> Result<()> {
    stream.write_all(&greeting).await?;
    let mut buffer = vec![0; 65_536];
    loop {
        let length = stream.read(&mut buffer).await?;
        if length == 0 {
            return Ok(());
        }
        record.lock().unwrap().extend(&buffer[..length]);
        stream.write_all(&buffer[..length]).await?;
    }
}
