//! A connection that gives up on a server which has gone silent, as one does in a failover.

use std::io::ErrorKind;
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::stream::{self, BoxStream, StreamExt};
use sqlx::any::{AnyArguments, AnyQueryResult, AnyRow, AnyStatement, AnyTypeInfo};
use sqlx::postgres::PgConnectOptions;
use sqlx::{ConnectOptions, Either, Executor, PgConnection, Result, SqlStr};
use sqlx_core::any::AnyConnectionBackend;

use super::CONNECT_TIMEOUT;

/// For each row of an answer, so that a long answer has all the time that it needs.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(20);
/// The pool pings before and after each use. Less than a query waits for a connection, so that it
/// gets the one that this frees.
const PING_TIMEOUT: Duration = Duration::from_secs(5);
/// The server stops waiting for a lock before we stop waiting for it, and frees the locks and
/// connections of a gateway that has gone silent.
const SESSION: &str = "SET lock_timeout = '15s'; SET idle_in_transaction_session_timeout = '30s'; \
                       SET tcp_keepalives_idle = 30; SET tcp_keepalives_interval = 10; \
                       SET tcp_keepalives_count = 3";

#[derive(Debug)]
pub(super) struct TimedConnection {
    inner: PgConnection,
    watch: Watch,
}

/// Once one deadline has passed, all that follows fails at once.
#[derive(Debug, Default)]
struct Watch {
    has_expired: bool,
}

impl Watch {
    async fn run<T>(
        &mut self,
        limit: Duration,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        if !self.has_expired
            && let Ok(outcome) = tokio::time::timeout(limit, work).await
        {
            return outcome;
        }
        self.has_expired = true;
        Err(sqlx::Error::Io(ErrorKind::TimedOut.into()))
    }
}

impl TimedConnection {
    pub async fn open(options: &PgConnectOptions) -> Result<TimedConnection> {
        let mut watch = Watch::default();
        let mut inner = watch.run(CONNECT_TIMEOUT, options.connect()).await?;
        watch.run(CONNECT_TIMEOUT, inner.execute(SESSION)).await?;
        Ok(TimedConnection { inner, watch })
    }
}

impl AnyConnectionBackend for TimedConnection {
    fn name(&self) -> &str {
        self.inner.name()
    }

    fn close(self: Box<Self>) -> BoxFuture<'static, Result<()>> {
        let TimedConnection { inner, mut watch } = *self;
        Box::pin(async move { watch.run(PING_TIMEOUT, Box::new(inner).close()).await })
    }

    fn close_hard(self: Box<Self>) -> BoxFuture<'static, Result<()>> {
        Box::pin(std::future::ready(Ok(())))
    }

    fn ping(&mut self) -> BoxFuture<'_, Result<()>> {
        Box::pin(self.watch.run(PING_TIMEOUT, self.inner.ping()))
    }

    fn begin(&mut self, statement: Option<SqlStr>) -> BoxFuture<'_, Result<()>> {
        Box::pin(self.watch.run(ANSWER_TIMEOUT, self.inner.begin(statement)))
    }

    fn commit(&mut self) -> BoxFuture<'_, Result<()>> {
        Box::pin(self.watch.run(ANSWER_TIMEOUT, self.inner.commit()))
    }

    fn rollback(&mut self) -> BoxFuture<'_, Result<()>> {
        Box::pin(self.watch.run(ANSWER_TIMEOUT, self.inner.rollback()))
    }

    fn start_rollback(&mut self) {
        self.inner.start_rollback();
    }

    fn get_transaction_depth(&self) -> usize {
        self.inner.get_transaction_depth()
    }

    fn shrink_buffers(&mut self) {
        self.inner.shrink_buffers();
    }

    fn flush(&mut self) -> BoxFuture<'_, Result<()>> {
        Box::pin(self.watch.run(ANSWER_TIMEOUT, self.inner.flush()))
    }

    fn should_flush(&self) -> bool {
        self.inner.should_flush()
    }

    fn fetch_many(
        &mut self,
        query: SqlStr,
        persistent: bool,
        arguments: Option<AnyArguments>,
    ) -> BoxStream<'_, Result<Either<AnyQueryResult, AnyRow>>> {
        let rows = AnyConnectionBackend::fetch_many(&mut self.inner, query, persistent, arguments);
        let state = (rows, &mut self.watch);
        Box::pin(stream::try_unfold(state, |(mut rows, watch)| async move {
            let next = async { rows.next().await.transpose() };
            let row = watch.run(ANSWER_TIMEOUT, next).await?;
            Ok(row.map(|row| (row, (rows, watch))))
        }))
    }

    fn fetch_optional(
        &mut self,
        query: SqlStr,
        persistent: bool,
        arguments: Option<AnyArguments>,
    ) -> BoxFuture<'_, Result<Option<AnyRow>>> {
        let row =
            AnyConnectionBackend::fetch_optional(&mut self.inner, query, persistent, arguments);
        Box::pin(self.watch.run(ANSWER_TIMEOUT, row))
    }

    fn prepare_with<'c, 'q: 'c>(
        &'c mut self,
        sql: SqlStr,
        parameters: &[AnyTypeInfo],
    ) -> BoxFuture<'c, Result<AnyStatement>> {
        let statement = AnyConnectionBackend::prepare_with(&mut self.inner, sql, parameters);
        Box::pin(self.watch.run(ANSWER_TIMEOUT, statement))
    }
}
