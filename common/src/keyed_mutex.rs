//! An asynchronous mutex for each key, which takes memory only while somebody holds or awaits it.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Weak};

use tokio::sync::{Mutex, OwnedMutexGuard};

pub struct KeyedMutex<K = String>(parking_lot::Mutex<HashMap<K, Weak<Mutex<()>>>>);

impl<K> Default for KeyedMutex<K> {
    fn default() -> Self {
        KeyedMutex(parking_lot::Mutex::default())
    }
}

impl<K: Eq + Hash> KeyedMutex<K> {
    pub async fn lock(&self, key: impl Into<K>) -> OwnedMutexGuard<()> {
        self.mutex_for(key.into()).lock_owned().await
    }

    /// For a caller that locks the same key several times.
    pub fn mutex_for(&self, key: K) -> Arc<Mutex<()>> {
        let mut mutexes = self.0.lock();
        if let Some(mutex) = mutexes.get(&key).and_then(Weak::upgrade) {
            return mutex;
        }
        mutexes.retain(|_, mutex| mutex.strong_count() > 0);
        let mutex = Arc::default();
        mutexes.insert(key, Arc::downgrade(&mutex));
        mutex
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_key_excludes_only_itself_and_is_forgotten_when_free() {
        let mutexes = KeyedMutex::<String>::default();
        let held = mutexes.lock("a").await;
        assert!(mutexes.mutex_for("a".into()).try_lock().is_err());
        drop((mutexes.lock("b").await, held));
        let _held = mutexes.lock("c").await;
        assert_eq!(mutexes.0.lock().len(), 1);
    }
}
