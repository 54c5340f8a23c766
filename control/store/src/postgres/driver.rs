//! Has sqlx's `Any` open PostgreSQL with our options and our connection.
//!
//! Its own driver takes only what a URL can say. A driver is made from a whole `Database`, of
//! which `Any` uses nothing but `Options::connect`; the rest of this file satisfies the traits.

use std::borrow::Cow;
use std::str::FromStr;
use std::sync::Once;
use std::time::Duration;

use log::LevelFilter;
use sqlx::any::AnyConnectOptions;
use sqlx::error::BoxDynError;
use sqlx::postgres::{PgConnectOptions, PgQueryResult, PgTypeInfo};
use sqlx::{ColumnIndex, ConnectOptions, Either, Result, SqlStr, Sqlite, Transaction};
use sqlx_core::Url;
use sqlx_core::any::AnyConnectionBackend;
use sqlx_core::any::driver::AnyDriver;
use sqlx_core::transaction::TransactionManager;

use super::connection::TimedConnection;

pub(crate) fn install_drivers() {
    static DRIVERS: [AnyDriver; 2] = [
        AnyDriver::without_migrate::<Sqlite>(),
        AnyDriver::without_migrate::<Driver>(),
    ];
    static ONCE: Once = Once::new();
    ONCE.call_once(|| sqlx::any::install_drivers(&DRIVERS).expect("only the store installs any"));
}

#[derive(Debug)]
pub(super) struct Driver;

#[derive(Clone, Debug)]
pub(super) struct Options(PgConnectOptions);

/// Stands for the types that `Any` never makes.
#[derive(Clone, Debug, Default)]
pub(super) struct Unused;

impl sqlx::Database for Driver {
    type Connection = TimedConnection;
    type TransactionManager = Unused;
    type Row = Unused;
    type QueryResult = PgQueryResult;
    type Column = Unused;
    type TypeInfo = PgTypeInfo;
    type Value = Unused;
    type ValueRef<'r> = Unused;
    type Arguments = Unused;
    type ArgumentBuffer = Unused;
    type Statement = Unused;
    const NAME: &'static str = "PostgreSQL";
    const URL_SCHEMES: &'static [&'static str] = &["postgres", "postgresql"];
}

impl ConnectOptions for Options {
    type Connection = TimedConnection;

    fn from_url(url: &Url) -> Result<Options> {
        super::options(url).map(Options)
    }

    async fn connect(&self) -> Result<TimedConnection> {
        TimedConnection::open(&self.0).await
    }

    fn log_statements(self, level: LevelFilter) -> Options {
        Options(self.0.log_statements(level))
    }

    fn log_slow_statements(self, level: LevelFilter, duration: Duration) -> Options {
        Options(self.0.log_slow_statements(level, duration))
    }
}

impl TryFrom<&AnyConnectOptions> for Options {
    type Error = sqlx::Error;

    fn try_from(options: &AnyConnectOptions) -> Result<Options> {
        Options::from_url(&options.database_url)
    }
}

impl FromStr for Options {
    type Err = sqlx::Error;

    fn from_str(url: &str) -> Result<Options> {
        Options::try_from(&url.parse::<AnyConnectOptions>()?)
    }
}

impl sqlx::Connection for TimedConnection {
    type Database = Driver;
    type Options = Options;

    async fn close(self) -> Result<()> {
        AnyConnectionBackend::close(Box::new(self)).await
    }

    async fn close_hard(self) -> Result<()> {
        AnyConnectionBackend::close_hard(Box::new(self)).await
    }

    async fn ping(&mut self) -> Result<()> {
        AnyConnectionBackend::ping(self).await
    }

    async fn begin(&mut self) -> Result<Transaction<'_, Driver>> {
        unreachable!()
    }

    fn shrink_buffers(&mut self) {
        AnyConnectionBackend::shrink_buffers(self);
    }

    async fn flush(&mut self) -> Result<()> {
        AnyConnectionBackend::flush(self).await
    }

    fn should_flush(&self) -> bool {
        AnyConnectionBackend::should_flush(self)
    }
}

/// Implements a trait for [`Unused`].
macro_rules! unused {
    ($name:path { $([$($signature:tt)*])* $(; $($rest:tt)*)? }) => {
        impl $name for Unused {
            type Database = Driver;
            $($($signature)* { unreachable!() })*
            $($($rest)*)?
        }
    };
}

unused!(TransactionManager {
    [async fn begin(_: &mut TimedConnection, _: Option<SqlStr>) -> Result<()>]
    [async fn commit(_: &mut TimedConnection) -> Result<()>]
    [async fn rollback(_: &mut TimedConnection) -> Result<()>]
    [fn start_rollback(_: &mut TimedConnection)]
    [fn get_transaction_depth(_: &TimedConnection) -> usize]
});
unused!(sqlx::Row {
    [fn columns(&self) -> &[Unused]]
    [fn try_get_raw<I: ColumnIndex<Self>>(&self, _: I) -> Result<Unused>]
});
unused!(sqlx::Column {
    [fn ordinal(&self) -> usize]
    [fn name(&self) -> &str]
    [fn type_info(&self) -> &PgTypeInfo]
});
unused!(sqlx::Value {
    [fn as_ref(&self) -> Unused]
    [fn type_info(&self) -> Cow<'_, PgTypeInfo>]
    [fn is_null(&self) -> bool]
});
unused!(sqlx::ValueRef<'_> {
    [fn to_owned(&self) -> Unused]
    [fn type_info(&self) -> Cow<'_, PgTypeInfo>]
    [fn is_null(&self) -> bool]
});
unused!(sqlx::Arguments {
    [fn reserve(&mut self, _: usize, _: usize)]
    [fn add<'t, T: sqlx::Encode<'t, Driver>>(&mut self, _: T) -> Result<(), BoxDynError>]
    [fn len(&self) -> usize]
});
unused!(sqlx::Statement {
    [fn into_sql(self) -> SqlStr]
    [fn sql(&self) -> &SqlStr]
    [fn parameters(&self) -> Option<Either<&[PgTypeInfo], usize>>]
    [fn columns(&self) -> &[Unused]];
    sqlx_core::impl_statement_query!(Unused);
});
